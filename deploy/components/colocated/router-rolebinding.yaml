# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: chosen-by-target
$patch: delete
