# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: chosen-by-target
$patch: delete
