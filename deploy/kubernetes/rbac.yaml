# Everything that `keelrack executor --executor kubernetes` may do. The tests run it under this file.
#
# Jobs get a namespace apart from the executor's, because whoever makes pods can read their namespace's Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: keelrack
---
apiVersion: v1
kind: Namespace
metadata:
  name: keelrack-jobs
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keelrack-executor
  namespace: keelrack
---
# Across the cluster it only reads: nodes for racks and health, and pods to see who else holds GPUs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keelrack-executor
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keelrack-executor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keelrack-executor}
subjects:
  - {kind: ServiceAccount, name: keelrack-executor, namespace: keelrack}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keelrack-executor
  namespace: keelrack-jobs
rules:
  # `patch` tells ranks of a swap or a stop, and takes a lost node's pod out of its job's service.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, create, patch, delete]
  # For `keelrack logs`, and to learn of checkpoints, progress and hangs.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # For `keelrack exec`, and nothing else. Without this rule, that command is refused.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # One for each job: its newest command, and the members file that its pods mount.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, create, delete]
  # `get` finds out whether a job's user or its team has the secret that it names. `create` is for job keys.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  # Used only with --compute-domain.
  - apiGroups: [resource.nvidia.com]
    resources: [computedomains]
    verbs: [list, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keelrack-executor
  namespace: keelrack-jobs
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keelrack-executor}
subjects:
  - {kind: ServiceAccount, name: keelrack-executor, namespace: keelrack}
