# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
# The same as: tensorferry recipe --provider gke-a4-dranet --nodes-per-worker 2 --model deepseek-ai/DeepSeek-V3 --disk-per-pod 700
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- resources.yaml
