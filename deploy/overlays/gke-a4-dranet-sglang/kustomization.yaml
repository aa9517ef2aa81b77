# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
# The same as: tensorferry recipe --provider gke-a4-dranet --engine sglang
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- resources.yaml
