"""A real Slurm cluster of two nodes, each with an address, in two private network namespaces."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys

from helpers import environment, run, wait_for

NODES = ("gpu01", "gpu02")

CONFIGURATION = """
ClusterName=test
SlurmctldHost=head(10.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
NodeName=gpu01 NodeAddr=10.0.0.1 Port=7001 CPUs=8 Gres=gpu:8
NodeName=gpu02 NodeAddr=10.0.0.2 Port=7002 CPUs=8 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
"""


@contextlib.contextmanager
def cluster(folder):
    """Gives a function that runs a command on the head node."""
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-7]\n")
    for index in range(8):  # Slurm wants a device file for each card.
        (folder / f"card{index}").symlink_to("/dev/null")
    names = (f"10.0.0.{n} {name} {name}.cluster.test" for n, name in enumerate(NODES, 1))
    (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *names, "10.0.0.1 head\n"]))
    # Each node is a machine of its own, with a name and a boot id.
    node = "hostname $0.cluster.test; echo boot-$0 > $0.id"
    node += "; mount --bind $0.id /proc/sys/kernel/random/boot_id; exec slurmd -D -N $0"
    script = f"""
        set -e
        hostname head; mount --bind hosts /etc/hosts
        touch net; unshare --net=net ip link set lo up
        ip link add first type veth peer name second netns ./net
        ip link set lo up; ip address add 10.0.0.1/24 dev first; ip link set first up
        nsenter --net=net sh -ec 'ip address add 10.0.0.2/24 dev second; ip link set second up'
        unshare -mu sh -ec {shlex.quote(node)} gpu01 &
        nsenter --net=net unshare -mu sh -ec {shlex.quote(node)} gpu02 &
        touch up
        exec slurmctld -D
    """
    own = {"SLURM_CONF": folder / "slurm.conf", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    with open(folder / "log", "w") as log:
        head = subprocess.Popen(
            ["unshare", "-nmu", "sh", "-c", script],
            env=environment(own),
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def on_head(*command, env=None, **options):
        enter = "nsenter", "--net", "--mount", "--uts", f"--target={head.pid}", f"--wd={folder}"
        return run(*enter, *command, env={**own, **(env or {})}, **options)

    try:
        wait_for((folder / "up").exists, 30)
        wait_for(lambda: on_head("sinfo", "-ho%D %t", status=None).stdout == "2 idle\n", 60)
        yield on_head
    finally:
        os.killpg(head.pid, signal.SIGKILL)
        head.wait()
        sys.stderr.write((folder / "log").read_text()[-3000:])


def run_batch(on_head, *arguments, env=None):
    """Run a batch job, and return its exit status. `sbatch --wait` polls only twice a minute."""
    job = on_head("sbatch", "--parsable", *arguments, env=env).stdout.strip()
    ended = r"(?s)JobState=(?:COMPLETED|FAILED) .*? ExitCode=(\d+):0"
    show = "scontrol", "show", "job", job
    return int(wait_for(lambda: re.search(ended, on_head(*show).stdout), pause=0.3)[1])
