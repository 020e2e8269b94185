apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lossd
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: lossd
  # There is no egress rule, because the server opens no connection.
  policyTypes: [Ingress, Egress]
  ingress:
    # Calls from pods of this namespace, and from namespaces that have this label.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels:
              lossd-client: "true"
      ports:
        - port: grpc
    # The metrics require no token, and show the callers' names.
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - port: metrics
