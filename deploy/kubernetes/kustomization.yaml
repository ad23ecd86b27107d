# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
  - executor.yaml
images:
  # Your own build of Keelrack.
  - {name: keelrack, newName: registry.example.com/keelrack, newTag: 0.3.0}
configMapGenerator:
  - name: keelrack-connection
    namespace: keelrack
    literals:
      - KEELRACK_URL=nats://nats.keelrack:4222
      - KEELRACK_CLUSTER=default
  - name: keelrack-pod-template
    namespace: keelrack
    files:
      - pod-template.yaml
