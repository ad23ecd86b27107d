# What every rank's pod starts from. Keelrack adds the node, the GPUs, the command and the environment.
apiVersion: v1
kind: Pod
spec:
  # The time that a job has to write a checkpoint after its stop signal, unless it states a --stop-grace.
  terminationGracePeriodSeconds: 60
  containers:
    - name: rank
      securityContext:
        # RDMA pins more than the 8 MiB of locked memory that a container inherits.
        capabilities: {add: [IPC_LOCK]}
      resources:
        # A pod with no requests is the first to be evicted when its node runs short.
        requests: {cpu: 8, memory: 32Gi}
        # limits: {rdma/ib: 1}
      # volumeMounts:
      #   - {name: checkpoints, mountPath: /checkpoints}
  # volumes:
  #   - name: checkpoints
  #     persistentVolumeClaim: {claimName: checkpoints}
