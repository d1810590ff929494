apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: agent-reach
resources: [registry.yaml, router.yaml]
images:
  - {name: agent-reach, newName: agent-reach, newTag: 0.1.0}  # where you pushed it
configMapGenerator:
  - name: settings
    files: [server.yaml]
    options: {disableNameSuffixHash: true}  # the services reload it, so pods need not restart
