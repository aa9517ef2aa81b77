# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chosen-by-target
spec:
  template:
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector:
              matchLabels:
                app.kubernetes.io/name: tensorferry
                app.kubernetes.io/instance: llm
                app.kubernetes.io/component: prefill
            topologyKey: kubernetes.io/hostname
