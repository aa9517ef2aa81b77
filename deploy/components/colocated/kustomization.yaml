# Written by scripts/write_recipes.py. Change its source, or patch this from a kustomization of your own.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
- resources.yaml
patches:
- path: prefill-decode-router-deployment.yaml
  target:
    kind: Deployment
    labelSelector: app.kubernetes.io/component in (prefill,decode,router)
- path: router-serviceaccount.yaml
  target:
    kind: ServiceAccount
    labelSelector: app.kubernetes.io/component in (router)
- path: router-role.yaml
  target:
    kind: Role
    labelSelector: app.kubernetes.io/component in (router)
- path: router-rolebinding.yaml
  target:
    kind: RoleBinding
    labelSelector: app.kubernetes.io/component in (router)
- path: router-service.yaml
  target:
    kind: Service
    labelSelector: app.kubernetes.io/component in (router)
