# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: llm-rdma-8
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
          count: 8
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: llm-router
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: llm-router
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: router
rules:
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: llm-router
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: router
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: llm-router
subjects:
- kind: ServiceAccount
  name: llm-router
---
apiVersion: v1
kind: Service
metadata:
  name: llm-router
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: router
spec:
  selector:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: router
  ports:
  - name: http
    port: 8000
    targetPort: http
  ipFamilyPolicy: PreferDualStack
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm-router
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: router
spec:
  replicas: 1
  progressDeadlineSeconds: 7380
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorferry
      app.kubernetes.io/instance: llm
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorferry
        app.kubernetes.io/instance: llm
        app.kubernetes.io/component: router
      annotations:
        prometheus.io/scrape: 'true'
        prometheus.io/port: "29000"
        prometheus.io/path: /metrics
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 180
      serviceAccountName: llm-router
      containers:
      - name: router
        image: "tensorferry-vllm:0.1.0"
        command:
        - sh
        - -c
        - 'case "$POD_IPS" in *:*) any=:: ;; *) any=0.0.0.0 ;; esac; exec vllm-router "$@" --host "$any" --prometheus-host "$any"'
        - sh
        args:
        - --port
        - "8000"
        - --prometheus-port
        - "29000"
        - --worker-startup-timeout-secs
        - "3600"
        - --worker-startup-check-interval
        - "5"
        - --vllm-pd-disaggregation
        - --service-discovery
        - --service-discovery-namespace
        - $(POD_NAMESPACE)
        - --service-discovery-port
        - "8000"
        - --prefill-selector
        - app.kubernetes.io/name=tensorferry
        - app.kubernetes.io/instance=llm
        - app.kubernetes.io/component=prefill
        - --decode-selector
        - app.kubernetes.io/name=tensorferry
        - app.kubernetes.io/instance=llm
        - app.kubernetes.io/component=decode
        env:
        - name: POD_IPS
          valueFrom:
            fieldRef:
              fieldPath: status.podIPs
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        ports:
        - name: http
          containerPort: 8000
        - name: router-metrics
          containerPort: 29000
        resources:
          requests:
            cpu: "1"
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        readinessProbe:
          httpGet:
            path: /readiness
            port: 8000
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 3
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - "10"
        terminationMessagePolicy: FallbackToLogsOnError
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
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: llm-prefill
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: prefill
spec:
  replicas: 1
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: 0
      maxUnavailable: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: tensorferry
          app.kubernetes.io/instance: llm
          app.kubernetes.io/component: prefill
        annotations:
          prometheus.io/scrape: 'true'
          prometheus.io/port: "19090"
          prometheus.io/path: /metrics
      spec:
        enableServiceLinks: false
        terminationGracePeriodSeconds: 180
        serviceAccountName: llm-worker
        automountServiceAccountToken: false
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
          image: "tensorferry-vllm:0.1.0"
          command:
          - sh
          - -c
          - 'case "$POD_IPS" in *:*) any=:: ;; *) any=0.0.0.0 ;; esac; ulimit -l unlimited; tensorferry doctor --require rdma && exec tensorferry run -- "$@" --host "$any" --data-parallel-start-rank $$((LWS_WORKER_INDEX * 8))'
          - sh
          args:
          - vllm
          - serve
          - "deepseek-ai/DeepSeek-V3"
          - --port
          - "8000"
          - --shutdown-timeout
          - "120"
          - --tensor-parallel-size
          - "1"
          - --data-parallel-size
          - "16"
          - --data-parallel-size-local
          - "8"
          - --data-parallel-address
          - $(LWS_LEADER_ADDRESS)
          - --data-parallel-hybrid-lb
          - --enable-expert-parallel
          - --all2all-backend
          - deepep_high_throughput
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
          - name: VLLM_HOST_IP
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: GLOO_SOCKET_IFNAME
            value: eth0
          ports:
          - name: http
            containerPort: 8000
          - name: tensorferry
            containerPort: 19090
          resources:
            requests:
              cpu: "32"
              memory: 256Gi
              ephemeral-storage: 700Gi
            limits:
              nvidia.com/gpu: "8"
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
          - name: shm
            mountPath: /dev/shm
          startupProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 1
          livenessProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 10
          lifecycle:
            preStop:
              exec:
                command:
                - sleep
                - "30"
          terminationMessagePolicy: FallbackToLogsOnError
        volumes:
        - name: models
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
        resourceClaims:
        - name: devices
          resourceClaimTemplateName: llm-rdma-8
        nodeSelector:
          cloud.google.com/gke-accelerator: nvidia-b200
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: llm-decode
  labels:
    app.kubernetes.io/name: tensorferry
    app.kubernetes.io/instance: llm
    app.kubernetes.io/component: decode
spec:
  replicas: 1
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: 0
      maxUnavailable: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: tensorferry
          app.kubernetes.io/instance: llm
          app.kubernetes.io/component: decode
        annotations:
          prometheus.io/scrape: 'true'
          prometheus.io/port: "19090"
          prometheus.io/path: /metrics
      spec:
        enableServiceLinks: false
        terminationGracePeriodSeconds: 180
        serviceAccountName: llm-worker
        automountServiceAccountToken: false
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
          image: "tensorferry-vllm:0.1.0"
          command:
          - sh
          - -c
          - 'case "$POD_IPS" in *:*) any=:: ;; *) any=0.0.0.0 ;; esac; ulimit -l unlimited; tensorferry doctor --require rdma && exec tensorferry run -- "$@" --host "$any" --data-parallel-start-rank $$((LWS_WORKER_INDEX * 8))'
          - sh
          args:
          - vllm
          - serve
          - "deepseek-ai/DeepSeek-V3"
          - --port
          - "8000"
          - --shutdown-timeout
          - "120"
          - --tensor-parallel-size
          - "1"
          - --data-parallel-size
          - "16"
          - --data-parallel-size-local
          - "8"
          - --data-parallel-address
          - $(LWS_LEADER_ADDRESS)
          - --data-parallel-hybrid-lb
          - --enable-expert-parallel
          - --all2all-backend
          - deepep_low_latency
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
          - name: VLLM_HOST_IP
            valueFrom:
              fieldRef:
                fieldPath: status.podIP
          - name: GLOO_SOCKET_IFNAME
            value: eth0
          ports:
          - name: http
            containerPort: 8000
          - name: tensorferry
            containerPort: 19090
          resources:
            requests:
              cpu: "32"
              memory: 256Gi
              ephemeral-storage: 700Gi
            limits:
              nvidia.com/gpu: "8"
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
          - name: shm
            mountPath: /dev/shm
          startupProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 1
          livenessProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 10
          lifecycle:
            preStop:
              exec:
                command:
                - sleep
                - "30"
          terminationMessagePolicy: FallbackToLogsOnError
        volumes:
        - name: models
          emptyDir: {}
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
        resourceClaims:
        - name: devices
          resourceClaimTemplateName: llm-rdma-8
        nodeSelector:
          cloud.google.com/gke-accelerator: nvidia-b200
