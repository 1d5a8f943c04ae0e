# Build the image from the Dockerfile, push it, and name it below. Then make the secret:
#   kubectl create secret generic sluicegate \
#     --from-literal=KEY_SECRET="$(openssl rand -hex 32)" --from-literal=ADMIN_TOKEN="$(openssl rand -hex 32)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: sluicegate
data:
  sluicegate.yaml: |
    listen: 0.0.0.0:8080
    admin: { address: 0.0.0.0:9480, token: "${ADMIN_TOKEN}" }
    store: redis://redis:6379
    key_secret: ${KEY_SECRET}
    shutdown: { delay: 5s }
    # Behind an ingress, list its addresses, or all of its clients count as one:
    # trusted_proxies: [10.0.0.0/8]
    limits:
      per-ip: { key: ip, rate: 100/s }
    services:
      api: { upstream: "http://api:3000" }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sluicegate
spec:
  replicas: 2
  selector:
    matchLabels: { app: sluicegate }
  template:
    metadata:
      labels: { app: sluicegate }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9480" }
    spec:
      terminationGracePeriodSeconds: 45
      containers:
        - name: sluicegate
          image: sluicegate:0.1.0
          args: [--log-format, json, run, /etc/sluicegate/sluicegate.yaml]
          envFrom:
            - secretRef: { name: sluicegate }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9480 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          resources:
            requests: { cpu: 500m, memory: 128Mi }
            limits: { cpu: "2", memory: 512Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # The whole folder: a file mounted by subPath never sees the ConfigMap change.
            - { name: config, mountPath: /etc/sluicegate, readOnly: true }
      volumes:
        - name: config
          configMap: { name: sluicegate }
---
apiVersion: v1
kind: Service
metadata:
  name: sluicegate
spec:
  selector: { app: sluicegate }
  ports:
    - { name: http, port: 80, targetPort: http }
