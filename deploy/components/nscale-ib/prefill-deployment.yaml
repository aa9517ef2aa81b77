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
        env:
        - name: UCX_NET_DEVICES
          value: mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1,mlx5_4:1,mlx5_5:1,mlx5_10:1,mlx5_11:1
