ssh: -i /etc/vknode/ssh/key -o UserKnownHostsFile=/etc/vknode/ssh/known_hosts me@login.example
workDir: /scratch/me/vknode
setup:
  - module load python apptainer
partition: gpu
namespaces: [default]
