self-hosted-runner:
  labels: [gpu-16gb]
