apiVersion: apps/v1
kind: Deployment
metadata: { name: redis }
spec:
  strategy: { type: Recreate }
  selector: { matchLabels: { app: redis } }
  template:
    metadata: { labels: { app: redis, tier: inside } }
    spec:
      securityContext: { runAsUser: 999 }
      volumes: [{ name: secrets, secret: { secretName: redis } }]
      containers:
        - name: redis
          image: redis:7.2
          args: [redis-server, /secrets/redis/auth.conf, --save, ""]
          volumeMounts: [{ name: secrets, mountPath: /secrets/redis, readOnly: true }]
          readinessProbe: { tcpSocket: { port: 6379 } }
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  selector: { app: redis }
  ports: [{ port: 6379 }]
