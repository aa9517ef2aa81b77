# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chosen-by-target
spec:
  template:
    spec:
      resourceClaims:
      - name: devices
        resourceClaimTemplateName: llm-gpu-rdma-4
      containers:
      - name: main
        resources:
          claims:
          - name: devices
          limits: null
