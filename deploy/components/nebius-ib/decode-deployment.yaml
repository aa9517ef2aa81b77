# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chosen-by-target
spec:
  template:
    spec:
      containers:
      - name: main
        resources:
          limits:
            rdma/ib: "1"
