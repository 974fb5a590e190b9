apiVersion: apps/v1
kind: Deployment
metadata: { name: worker }
spec:
  replicas: 2
  # A rolling update would wait for a spare GPU, and run two releases on one database.
  strategy: { type: Recreate }
  selector: { matchLabels: { app: worker } }
  template:
    metadata: { labels: { app: worker } }
    spec:
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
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
      containers:
        - name: worker
          image: oncontour:gpu
          args: [worker]
          securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: settings, mountPath: /etc/oncontour/oncontour.toml, subPath: oncontour.toml, readOnly: true }
            - { name: tls, mountPath: /etc/oncontour/tls, readOnly: true }
            - { name: secrets, mountPath: /secrets/oncontour, readOnly: true }
          env:
            - { name: ONCONTOUR_CONFIG, value: /etc/oncontour/oncontour.toml }
            - { name: ONCONTOUR_SECRETS_DIR, value: /secrets/oncontour }
            - { name: ONCONTOUR_WORKER__ALIVE_FILE, value: /tmp/alive }
          resources:
            requests: { cpu: "2", memory: 6Gi }
            limits: { nvidia.com/gpu: 1 }
          # The worker touches the file once its models are loaded, also in a database outage.
          startupProbe:
            exec: { command: [test, -e, /tmp/alive] }
            periodSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec: { command: [sh, -c, "find /tmp/alive -mmin -1 | grep -q ."] }
            timeoutSeconds: 5
