# An example for three control hosts under systemd. The rules want a `job` that starts with keelrack-,
# and a `cluster` label on every target.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: keelrack-scheduler
    static_configs:
      - targets: ["control-1:8473", "control-2:8473", "control-3:8473"]
        labels: {cluster: default}
  - job_name: keelrack-executor
    static_configs:
      - targets: ["control-1:8474", "control-2:8474"]
        labels: {cluster: default}
  - job_name: keelrack-projector
    static_configs:
      - targets: ["control-3:8475"]
        labels: {cluster: default}
  - job_name: keelrack-gateway
    static_configs:
      - targets: ["control-3:8476"]
        labels: {cluster: default}
