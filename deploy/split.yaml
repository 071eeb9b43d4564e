# A router, one prefill worker of two ranks, and two decode workers. First make the secret:
#   kubectl create secret generic octavo --from-literal=OCTAVO_KV_TOKEN=... --from-literal=OCTAVO_API_KEY=...
apiVersion: v1
kind: Service
metadata: {name: octavo}
spec:
  selector: {app: octavo-router}
  ports: [{name: http, port: 8000}]
---
# Headless, so that each worker has a name of its own.
apiVersion: v1
kind: Service
metadata: {name: workers}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {tier: octavo-worker}
  ports: [{name: http, port: 8000}, {name: kv, port: 8001}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  selector: {matchLabels: {app: octavo-router}}
  template:
    metadata: {labels: {app: octavo-router}}
    spec:
      enableServiceLinks: false # They would set OCTAVO_PORT.
      containers:
        - name: router
          image: octavo
          args:
            - route
            - --host=0.0.0.0
            - --prefill=http://prefill-0.workers:8000
            - --decode=http://decode-0.workers:8000
            - --decode=http://decode-1.workers:8000
          envFrom: [{secretRef: {name: octavo}}]
          readinessProbe: {httpGet: {path: /ready, port: 8000}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: prefill}
spec:
  serviceName: workers
  replicas: 1
  selector: {matchLabels: {app: octavo-prefill}}
  template:
    metadata: {labels: {app: octavo-prefill, tier: octavo-worker}}
    spec:
      enableServiceLinks: false
      containers:
        - name: prefill
          image: octavo
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --host=0.0.0.0
            - --role=prefill
            - --kv-host=0.0.0.0
            - --kv-port=8001
            - --pipeline-parallel=2
          envFrom: [{secretRef: {name: octavo}}]
          resources: {limits: {cpu: "8", memory: 8Gi}}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /health, port: 8000}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: decode}
spec:
  serviceName: workers
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: octavo-decode}}
  template:
    metadata: {labels: {app: octavo-decode, tier: octavo-worker}}
    spec:
      enableServiceLinks: false
      containers:
        - name: decode
          image: octavo
          args: [serve, HuggingFaceTB/SmolLM2-360M-Instruct, --host=0.0.0.0, --role=decode]
          envFrom: [{secretRef: {name: octavo}}]
          resources: {limits: {cpu: "4", memory: 8Gi}}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /health, port: 8000}}
