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
apiVersion: v1
kind: ServiceAccount
metadata:
  name: llm-worker
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: worker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: llm-worker
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: worker
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: llm-k8s-service-discovery-role
subjects:
- kind: ServiceAccount
  name: llm-worker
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
          - sh
          - -c
          - 'case "$POD_IPS" in *:*) any=:: ;; *) any=0.0.0.0 ;; esac; exec tensorferry run -- "$@" --http-host "$any"'
          - sh
          args:
          - python3
          - -m
          - dynamo.frontend
          - --http-port
          - "8000"
          env:
          - name: POD_IPS
            valueFrom:
              fieldRef:
                fieldPath: status.podIPs
          - name: DYN_TCP_RPC_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_TCP_RESPONSE_STREAM_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_EVENT_PLANE_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: TENSORFERRY_BIND
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_HTTP_GRACEFUL_SHUTDOWN_TIMEOUT_SECS
            value: "120"
          - name: HF_HOME
            value: /models
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef:
                name: hf-token
                key: HF_TOKEN
                optional: true
          lifecycle:
            preStop:
              exec:
                command:
                - sleep
                - "10"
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
        terminationGracePeriodSeconds: 180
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
        terminationGracePeriodSeconds: 180
        serviceAccountName: llm-worker
        tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
        - key: sku
          operator: Equal
          value: gpu
          effect: NoSchedule
        containers:
        - name: main
          image: "tensorferry-dynamo:0.1.0"
          command:
          - sh
          - -c
          - 'case "$POD_IPS" in *:*) any=:: ;; *) any=0.0.0.0 ;; esac; export DYN_SYSTEM_HOST="$any"; ulimit -l unlimited; tensorferry doctor --require rdma && exec tensorferry run -- "$@"'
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
          - name: POD_IPS
            valueFrom:
              fieldRef:
                fieldPath: status.podIPs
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
          - name: DYN_TCP_RPC_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_TCP_RESPONSE_STREAM_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_EVENT_PLANE_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS
            value: "120"
          resources:
            requests:
              cpu: "16"
              memory: 128Gi
              ephemeral-storage: 80Gi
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
        terminationGracePeriodSeconds: 180
        serviceAccountName: llm-worker
        tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
        - key: sku
          operator: Equal
          value: gpu
          effect: NoSchedule
        containers:
        - name: main
          image: "tensorferry-dynamo:0.1.0"
          command:
          - sh
          - -c
          - 'case "$POD_IPS" in *:*) any=:: ;; *) any=0.0.0.0 ;; esac; export DYN_SYSTEM_HOST="$any"; ulimit -l unlimited; tensorferry doctor --require rdma && exec tensorferry run -- "$@"'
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
          - name: POD_IPS
            valueFrom:
              fieldRef:
                fieldPath: status.podIPs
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
          - name: DYN_TCP_RPC_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_TCP_RESPONSE_STREAM_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_EVENT_PLANE_HOST
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS
            value: "120"
          resources:
            requests:
              cpu: "16"
              memory: 128Gi
              ephemeral-storage: 80Gi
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
