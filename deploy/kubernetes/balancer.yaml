apiVersion: apps/v1
kind: Deployment
metadata:
  name: weir-balancer
spec:
  # Two would not agree on a conversation's replica.
  replicas: 1
  selector:
    matchLabels: { app: weir-balancer }
  template:
    metadata:
      labels: { app: weir-balancer }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The image's stop signal lets streams finish.
      terminationGracePeriodSeconds: 150
      containers:
        - name: haproxy
          image: haproxy:2.6
          args: [haproxy, -f, /etc/haproxy/haproxy.cfg]
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: { fieldPath: metadata.namespace }
            # In full, since HAProxy uses no search domains.
            - { name: REPLICAS_NAME, value: "weir-replicas.$(NAMESPACE).svc.cluster.local:9000" }
            - { name: BALANCER_ADDRESS, value: "0.0.0.0:8080" }
          ports:
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          volumeMounts:
            - { name: config, mountPath: /etc/haproxy, readOnly: true }
          startupProbe:
            tcpSocket: { port: http }
            periodSeconds: 2
            failureThreshold: 30
          # Not /health: with no replica up, clients should get the balancer's error.
          readinessProbe:
            tcpSocket: { port: http }
          livenessProbe:
            tcpSocket: { port: http }
      volumes:
        - name: config
          configMap: { name: weir-haproxy }
---
apiVersion: v1
kind: Service
metadata:
  name: weir
spec:
  selector: { app: weir-balancer }
  ports:
    - { name: http, port: 9000, targetPort: http }
