# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chosen-by-target
spec:
  template:
    metadata:
      annotations:
        networking.gke.io/default-interface: eth0
        networking.gke.io/interfaces: '[{"interfaceName": "eth0", "network": "default"}, {"interfaceName": "eth2", "network": "rdma-0"}, {"interfaceName": "eth3", "network": "rdma-1"}, {"interfaceName": "eth4", "network": "rdma-2"}, {"interfaceName": "eth5", "network": "rdma-3"}]'
    spec:
      containers:
      - name: main
        resources:
          limits:
            networking.gke.io.networks/rdma-0: "1"
            networking.gke.io.networks/rdma-0.IP: "1"
            networking.gke.io.networks/rdma-1: "1"
            networking.gke.io.networks/rdma-1.IP: "1"
            networking.gke.io.networks/rdma-2: "1"
            networking.gke.io.networks/rdma-2.IP: "1"
            networking.gke.io.networks/rdma-3: "1"
            networking.gke.io.networks/rdma-3.IP: "1"
