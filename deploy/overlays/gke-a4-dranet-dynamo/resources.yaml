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
---
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: llm
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
spec:
  backendFramework: vllm
  components:
  - name: frontend
    type: frontend
    replicas: 1
    runtimeVersionOverride: "1.6.1"
    podTemplate:
      spec:
        containers:
        - name: main
          image: "tensorferry-dynamo:0.1.0"
          command:
          - python3
          args:
          - -m
          - dynamo.frontend
          - --http-port
          - "8000"
          env:
          - name: HF_HOME
            value: /models
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef:
                name: hf-token
                key: HF_TOKEN
                optional: true
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
          volumeMounts:
          - name: models
            mountPath: /models
        volumes:
        - name: models
          emptyDir: {}
  - name: prefill
    type: prefill
    replicas: 1
    sharedMemorySize: 16Gi
    runtimeVersionOverride: "1.6.1"
    podTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: tensorferry
          app.kubernetes.io/instance: llm
          app.kubernetes.io/component: prefill
        annotations:
          prometheus.io/scrape: 'true'
          prometheus.io/port: "19090"
          prometheus.io/path: /metrics
          nvidia.com/deployment-rolling-update-max-surge: "0"
          nvidia.com/deployment-rolling-update-max-unavailable: "1"
      spec:
        enableServiceLinks: false
        tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
        containers:
        - name: main
          image: "tensorferry-dynamo:0.1.0"
          command:
          - sh
          - -c
          - ulimit -l unlimited; tensorferry doctor --require rdma && exec tensorferry run -- "$@"
          - sh
          args:
          - python3
          - -m
          - dynamo.vllm
          - --model
          - "Qwen/Qwen3-32B"
          - --disaggregation-mode
          - prefill
          - --tensor-parallel-size
          - "4"
          - --kv-transfer-config
          - '{"kv_connector":"NixlConnector","kv_role":"kv_producer","kv_load_failure_policy":"fail"}'
          env:
          - name: TENSORFERRY_PATHS
            value: local,ucx
          - name: TENSORFERRY_STRICT
            value: 'true'
          - name: TENSORFERRY_METRICS_PORT
            value: "19090"
          - name: TENSORFERRY_BIND
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: VLLM_NIXL_SIDE_CHANNEL_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: HF_HOME
            value: /models
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef:
                name: hf-token
                key: HF_TOKEN
                optional: true
          - name: UCX_IB_GPU_DIRECT_RDMA
            value: 'yes'
          - name: NCCL_SOCKET_IFNAME
            value: eth0
          resources:
            requests:
              cpu: "16"
              memory: 128Gi
            limits:
              nvidia.com/gpu: "4"
            claims:
            - name: devices
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
              add:
              - IPC_LOCK
              - SYS_RESOURCE
            runAsUser: 0
          volumeMounts:
          - name: models
            mountPath: /models
          terminationMessagePolicy: FallbackToLogsOnError
        volumes:
        - name: models
          emptyDir: {}
        resourceClaims:
        - name: devices
          resourceClaimTemplateName: llm-rdma-4
        nodeSelector:
          cloud.google.com/gke-accelerator: nvidia-b200
  - name: decode
    type: decode
    replicas: 1
    sharedMemorySize: 16Gi
    runtimeVersionOverride: "1.6.1"
    podTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: tensorferry
          app.kubernetes.io/instance: llm
          app.kubernetes.io/component: decode
        annotations:
          prometheus.io/scrape: 'true'
          prometheus.io/port: "19090"
          prometheus.io/path: /metrics
          nvidia.com/deployment-rolling-update-max-surge: "0"
          nvidia.com/deployment-rolling-update-max-unavailable: "1"
      spec:
        enableServiceLinks: false
        tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
        containers:
        - name: main
          image: "tensorferry-dynamo:0.1.0"
          command:
          - sh
          - -c
          - ulimit -l unlimited; tensorferry doctor --require rdma && exec tensorferry run -- "$@"
          - sh
          args:
          - python3
          - -m
          - dynamo.vllm
          - --model
          - "Qwen/Qwen3-32B"
          - --disaggregation-mode
          - decode
          - --tensor-parallel-size
          - "4"
          - --kv-transfer-config
          - '{"kv_connector":"NixlConnector","kv_role":"kv_consumer","kv_load_failure_policy":"fail"}'
          env:
          - name: TENSORFERRY_PATHS
            value: local,ucx
          - name: TENSORFERRY_STRICT
            value: 'true'
          - name: TENSORFERRY_METRICS_PORT
            value: "19090"
          - name: TENSORFERRY_BIND
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: VLLM_NIXL_SIDE_CHANNEL_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: HF_HOME
            value: /models
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef:
                name: hf-token
                key: HF_TOKEN
                optional: true
          - name: UCX_IB_GPU_DIRECT_RDMA
            value: 'yes'
          - name: NCCL_SOCKET_IFNAME
            value: eth0
          resources:
            requests:
              cpu: "16"
              memory: 128Gi
            limits:
              nvidia.com/gpu: "4"
            claims:
            - name: devices
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
              add:
              - IPC_LOCK
              - SYS_RESOURCE
            runAsUser: 0
          volumeMounts:
          - name: models
            mountPath: /models
          terminationMessagePolicy: FallbackToLogsOnError
        volumes:
        - name: models
          emptyDir: {}
        resourceClaims:
        - name: devices
          resourceClaimTemplateName: llm-rdma-4
        nodeSelector:
          cloud.google.com/gke-accelerator: nvidia-b200
