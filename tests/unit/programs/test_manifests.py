import pytest

from kcoral_jupyter.errors import UsageError
from kcoral_jupyter.jobs import manifests
from kcoral_jupyter.link.admin import Resources

HEAD = "apiVersion: gpu.scheduler.io/v1alpha1\nkind: CUDAExperiment\n"
WHOLE = f"""---
{HEAD}metadata: {{name: réseau, namespace: lab}}
spec:  # A comment.
  image: cuda:12
  command: [python, "my train.py"]
  arguments:
    - --epochs
    - 010
    - no
    - 1.10
  gpuRequired: 1
  numberOfGPUs: "2"
  replicas: 3
  minimumMemory: 1.5Gi
  minimumComputeCapability: 8.0
  profilingEnabled: True
  priority:
---
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "job.yml").write_text(WHOLE, encoding, newline=newline)
    assert manifests.read(tmp_path / "job.yml") == [
        manifests.Experiment(
            "réseau",
            ["python", "my train.py", "--epochs", "010", "no", "1.10"],
            Resources(2, memory=3 << 29, capability=80),
            3,
            True,
            ["spec.image", "metadata.namespace"],
        )
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "empty"),
        ("- a", "the document"),
        ("apiVersion: v1\nkind: Pod", "apiVersion"),
        (f"{HEAD}spec: {{image: a}}", "spec.command is missing"),
        (f"{HEAD}spec: [a]", "spec must have fields"),
        (f"{HEAD}spec:\n\tcommand: [a]", "line 4"),
        (f"{HEAD}spec: {{command: python a.py}}", "spec.command must be a list"),
        (f"{HEAD}spec: {{command: [a], arguments: [[b]]}}", "spec.arguments"),
        (f"{HEAD}spec: {{command: [a], command: [b]}}", "command is given twice"),
        (f"{HEAD}spec: {{command: [a], replicas: 0}}", "spec.replicas"),
        (f"{HEAD}spec: {{command: [a], gpuRequired: [1]}}", "spec.gpuRequired"),
        (f"{HEAD}spec: {{command: [a], minimumMemory: 40}}", "spec.minimumMemory"),
        (f"{HEAD}spec: {{command: [a], minimumComputeCapability: 80}}", "spec.minimumCompute"),
        (f"{HEAD}spec: {{command: [a], profilingEnabled: maybe}}", "spec.profilingEnabled"),
    ],
)
def test_a_bad_file_names_its_field(tmp_path, text, named):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UsageError, match=named):
        manifests.read(tmp_path / "job.yaml")
