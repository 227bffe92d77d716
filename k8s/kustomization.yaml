# `kubectl apply -k k8s`, once the namespace and the Secret exist. See docs/kubernetes.md.
resources: [base]
images:
  - name: baton
    newName: baton
    newTag: 0.1.0
