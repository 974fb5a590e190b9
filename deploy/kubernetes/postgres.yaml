apiVersion: apps/v1
kind: StatefulSet
metadata: { name: postgres }
spec:
  serviceName: postgres
  selector: { matchLabels: { app: postgres } }
  template:
    metadata: { labels: { app: postgres, tier: inside } }
    spec:
      securityContext: { runAsUser: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch }
      volumes: [{ name: secrets, secret: { secretName: postgres } }]
      containers:
        - name: postgres
          image: postgres:17
          env:
            - { name: POSTGRES_USER, value: oncontour }
            - { name: POSTGRES_PASSWORD_FILE, value: /secrets/postgres/password }
            - { name: PGDATA, value: /var/lib/postgresql/data/cluster }
          volumeMounts:
            - { name: database, mountPath: /var/lib/postgresql/data }
            - { name: secrets, mountPath: /secrets/postgres, readOnly: true }
          readinessProbe: { exec: { command: [pg_isready, -h, 127.0.0.1, -U, oncontour] } }
  volumeClaimTemplates:
    - metadata: { name: database }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 10Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: postgres }
spec:
  selector: { app: postgres }
  ports: [{ port: 5432 }]
