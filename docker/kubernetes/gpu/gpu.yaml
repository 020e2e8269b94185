apiVersion: apps/v1
kind: Deployment
metadata:
  name: lossd
spec:
  # A new pod may have no free GPU until an old pod has terminated.
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: lossd
          # Repeated so that this overlay's `images` entry overrides that of ../cpu.
          image: lossd
          resources:
            limits:
              nvidia.com/gpu: 1
