# Three servers behind two proxies. docs/guides/deploy.md says how to make the secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: telegpu
resources:
  - namespace.yaml
  - servers.yaml
  - proxy.yaml
  - ../../haproxy
configMapGenerator:
  - name: telegpu
    files: [telegpud.toml]
images:
  # There is no published image. Build deploy/docker/Dockerfile, push it, and put its name here.
  - name: telegpu
    newName: telegpu
    newTag: local
