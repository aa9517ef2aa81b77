# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: llm-rdma-4
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
spec:
  spec:
    devices:
      requests:
      - name: rdma
        exactly:
          deviceClassName: mrdma.google.com
          allocationMode: ExactCount
          count: 4
