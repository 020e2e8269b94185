apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - lossd.yaml
  - network-policy.yaml
images:
  # Set newName to the image's name in your registry.
  - name: lossd
    newTag: cpu
