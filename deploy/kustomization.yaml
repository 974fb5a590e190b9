# kubectl apply -k deploy, once the secrets of docs/deployment.md exist.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: oncontour
resources:
  - kubernetes/gateway.yaml
  - kubernetes/workers.yaml
  - kubernetes/postgres.yaml
  - kubernetes/redis.yaml
  - kubernetes/network.yaml
configMapGenerator:
  - name: settings
    files: [oncontour.toml]
