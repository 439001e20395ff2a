apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir-replicas
spec:
  replicas: 2
  strategy:
    # An update must not wait for a spare GPU.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: { app: weir-replica }
  template:
    metadata:
      labels: { app: weir-replica }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      # Their variables would start with WEIR_, as settings do.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Weir ends a Triton that is stuck, which it could not do to process 1.
      shareProcessNamespace: true
      # WEIR_DRAIN_S, and time for both containers to exit.
      terminationGracePeriodSeconds: 150
      initContainers:
        # A sidecar (Kubernetes 1.29 or later), so that it is stopped only when the shim has drained.
        - name: triton
          restartPolicy: Always
          image: triton-weir
          # These two ports ask for no key, so they stay inside the pod.
          args:
            - tritonserver
            - --model-repository=/models
            - --disable-auto-complete-config
            - --exit-timeout-secs=3
            - --http-address=127.0.0.1
            - --grpc-address=127.0.0.1
          envFrom:
            - configMapRef: { name: weir-settings }
          env:
            # Not auto, which would go on with the CPU if the pod lost its GPU.
            - { name: WEIR_DEVICE, value: cuda }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: weir, key: hf-token, optional: true }
          ports:
            - { name: metrics, containerPort: 8002 }
          resources:
            requests: { cpu: "3", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: cache, mountPath: /cache }
          # The kubelet's own HTTP probe cannot reach loopback.
          startupProbe:
            exec:
              command: [python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/models/chat/ready')"]
            periodSeconds: 10
            timeoutSeconds: 5
            # Half an hour, since a new pod downloads the model.
            failureThreshold: 180
          # Through the shim, since Triton calls itself ready even when a model's process is stuck.
          livenessProbe:
            httpGet: { path: /health, port: 9000 }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
      containers:
        - name: shim
          image: triton-weir
          args: [weir, shim, --triton, "127.0.0.1:8001", --host, 0.0.0.0, --port, "9000"]
          envFrom:
            - configMapRef: { name: weir-settings }
          env:
            - name: WEIR_API_KEY
              valueFrom:
                secretKeyRef: { name: weir, key: api-key }
          ports:
            - { name: http, containerPort: 9000 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          startupProbe:
            tcpSocket: { port: http }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 10
          # Not /health: the shim waits out a restart of Triton by itself.
          livenessProbe:
            tcpSocket: { port: http }
            periodSeconds: 10
      volumes:
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
        # Weights and compiled kernels. A volume that outlives the pod saves the download.
        - name: cache
          emptyDir: {}
---
# Headless: its name gives the balancer the address of each ready replica.
apiVersion: v1
kind: Service
metadata:
  name: weir-replicas
spec:
  clusterIP: None
  selector: { app: weir-replica }
  ports:
    - { name: http, port: 9000, targetPort: http }
