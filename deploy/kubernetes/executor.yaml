# Two executors, either of which can do all the work. Set the image and the URL in kustomization.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keelrack-executor
  namespace: keelrack
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: keelrack-executor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: keelrack-executor}
    spec:
      serviceAccountName: keelrack-executor
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: keelrack-executor}
      containers:
        - name: executor
          image: keelrack
          command: [keelrack]
          args:
            - executor
            - --executor=kubernetes
            - --namespace=keelrack-jobs
            - --pod-template=/etc/keelrack/pod-template.yaml
            # NVLink between nodes. It needs NVIDIA's DRA driver; remove it if IMEX runs on the hosts.
            - --compute-domain
            - --metrics-host=0.0.0.0
            - --metrics-port=9090
          envFrom:
            - configMapRef: {name: keelrack-connection}
            # KEELRACK_USER and KEELRACK_PASSWORD, or KEELRACK_TOKEN.
            - secretRef: {name: keelrack-nats}
          ports:
            - {name: metrics, containerPort: 9090}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 10
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pod-template, mountPath: /etc/keelrack, readOnly: true}
      volumes:
        - name: pod-template
          configMap: {name: keelrack-pod-template}
