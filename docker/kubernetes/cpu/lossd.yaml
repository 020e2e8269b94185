# Needs the Secrets lossd-tokens and lossd-tls: see docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lossd
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: lossd
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lossd
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Exceeds the preStop delay (10 s) plus the server's --drain-timeout (300 s).
      terminationGracePeriodSeconds: 320
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: lossd
          image: lossd
          env:
            - name: LOSSD_TOKEN_FILE
              value: /run/secrets/lossd/tokens
            - name: LOSSD_TLS_CERT
              value: /run/secrets/lossd-tls/tls.crt
            - name: LOSSD_TLS_KEY
              value: /run/secrets/lossd-tls/tls.key
            - name: LOSSD_METRICS_LISTEN
              value: 0.0.0.0:9090
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9090
          resources:
            # The server derives its thread count and memory limit from these limits.
            limits:
              cpu: "4"
              memory: 8Gi
          # Kubernetes' gRPC probes do not support TLS. The port is open exactly while the server accepts calls.
          startupProbe:
            tcpSocket:
              port: grpc
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            tcpSocket:
              port: grpc
            periodSeconds: 10
          # The kernel accepts connections for a frozen process too, so this probe needs a response.
          livenessProbe:
            httpGet:
              path: /metrics
              port: metrics
            periodSeconds: 20
            timeoutSeconds: 10
          lifecycle:
            # Clients send requests until the pod is removed from DNS.
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tokens
              mountPath: /run/secrets/lossd
              readOnly: true
            - name: tls
              mountPath: /run/secrets/lossd-tls
              readOnly: true
            - name: kernels
              mountPath: /var/cache/lossd
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tokens
          secret:
            secretName: lossd-tokens
        - name: tls
          secret:
            secretName: lossd-tls
        - name: kernels
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
# Headless, so that a client resolves every replica and balances its calls. A cluster IP would pin it to one.
apiVersion: v1
kind: Service
metadata:
  name: lossd
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: lossd
  ports:
    - name: grpc
      port: 50051
      appProtocol: grpc
    - name: metrics
      port: 9090
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lossd
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: lossd
