apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: data }
spec:
  accessModes: [ReadWriteMany]
  resources: { requests: { storage: 200Gi } }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: gateway }
spec:
  # Exactly one: only it knows which associations are open.
  replicas: 1
  strategy: { type: Recreate }
  selector: { matchLabels: { app: gateway } }
  template:
    metadata: { labels: { app: gateway } }
    spec:
      # Kubernetes would otherwise set variables that could be taken for our settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext: { runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001 }
      volumes:
        - { name: data, persistentVolumeClaim: { claimName: data } }
        - { name: settings, configMap: { name: settings } }
        - { name: secrets, secret: { secretName: oncontour } }
        - { name: tls, secret: { secretName: tls } }
      initContainers:
        # fsGroup is ignored on most ReadWriteMany volumes. A server that refuses chown to root
        # must export the directory writable for user 10001, and the gateway says if it is not.
        - name: set-data-owner
          image: oncontour:cpu
          command: [sh, -c, "chown 10001:10001 /data || echo 'The owner of /data is unchanged.'"]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts: [{ name: data, mountPath: /data }]
      containers:
        - name: gateway
          image: oncontour:cpu
          args: [serve]
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: settings, mountPath: /etc/oncontour/oncontour.toml, subPath: oncontour.toml, readOnly: true }
            - { name: tls, mountPath: /etc/oncontour/tls, readOnly: true }
            - { name: secrets, mountPath: /secrets/oncontour, readOnly: true }
          env:
            - { name: ONCONTOUR_CONFIG, value: /etc/oncontour/oncontour.toml }
            - { name: ONCONTOUR_SECRETS_DIR, value: /secrets/oncontour }
            - { name: ONCONTOUR_HTTP__HOST, value: 0.0.0.0 }
            - { name: ONCONTOUR_HTTP__TLS__CERTIFICATE, value: /etc/oncontour/tls/tls.crt }
            - { name: ONCONTOUR_HTTP__TLS__KEY, value: /etc/oncontour/tls/tls.key }
            - { name: ONCONTOUR_DICOM__HOST, value: 0.0.0.0 }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: dicom, containerPort: 11112 }
          resources: { requests: { cpu: "1", memory: 1Gi } }
          # Not /readyz: while no worker is alive, scans should still be taken and kept.
          # Not httpGet, which has a fixed scheme and fails under mutual TLS.
          startupProbe:
            exec: { command: [python, -m, oncontour.healthcheck] }
            timeoutSeconds: 15
            periodSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec: { command: [python, -m, oncontour.healthcheck] }
            timeoutSeconds: 15
            periodSeconds: 30
---
apiVersion: v1
kind: Service
metadata: { name: gateway }
spec:
  selector: { app: gateway }
  ports:
    - { name: http, port: 8000 }
    - { name: dicom, port: 11112 }
