# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: llm-gpu-rdma-4
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
spec:
  spec:
    devices:
      requests:
      - name: gpu-0
        exactly:
          deviceClassName: gpu.nvidia.com
          allocationMode: ExactCount
          count: 1
      - name: rdma-0
        exactly:
          deviceClassName: mrdma.google.com
          allocationMode: ExactCount
          count: 1
      - name: gpu-1
        exactly:
          deviceClassName: gpu.nvidia.com
          allocationMode: ExactCount
          count: 1
      - name: rdma-1
        exactly:
          deviceClassName: mrdma.google.com
          allocationMode: ExactCount
          count: 1
      - name: gpu-2
        exactly:
          deviceClassName: gpu.nvidia.com
          allocationMode: ExactCount
          count: 1
      - name: rdma-2
        exactly:
          deviceClassName: mrdma.google.com
          allocationMode: ExactCount
          count: 1
      - name: gpu-3
        exactly:
          deviceClassName: gpu.nvidia.com
          allocationMode: ExactCount
          count: 1
      - name: rdma-3
        exactly:
          deviceClassName: mrdma.google.com
          allocationMode: ExactCount
          count: 1
      constraints:
      - matchAttribute: resource.kubernetes.io/pcieRoot
        requests:
        - gpu-0
        - rdma-0
      - matchAttribute: resource.kubernetes.io/pcieRoot
        requests:
        - gpu-1
        - rdma-1
      - matchAttribute: resource.kubernetes.io/pcieRoot
        requests:
        - gpu-2
        - rdma-2
      - matchAttribute: resource.kubernetes.io/pcieRoot
        requests:
        - gpu-3
        - rdma-3
