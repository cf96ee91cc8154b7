import json

import pytest
from jobs import run, write_script

from memwatch.diagnosis.leak import diagnose_leak
from memwatch.memory import WORKERS
from memwatch.schedule import Budget

pytestmark = pytest.mark.slow

JOB = """
    import json, torch
    from memwatch.memory import WORKERS
    from memwatch.schedule import Budget
    from memwatch.diagnosis import workers
    from memwatch.diagnosis.leak import diagnose_leak

    class Noise:
        def __init__(self):
            self.seen = []
        def __len__(self):
            return 40
        def __getitem__(self, index):
            self.seen.append(bytes(100_000))
            return torch.rand(1).item()

    def epoch(method, diagnosis=None, first=0):
        torch.manual_seed(0)
        values = []
        loader = torch.utils.data.DataLoader(Noise(), num_workers=1, multiprocessing_context=method)
        for step, value in enumerate(loader, first):
            values.append(value.item())
            if diagnosis and step >= 5:
                diagnosis.advance(step)
        return values

    if __name__ == "__main__":
        plain, loop = epoch("fork"), torch.utils.data._utils.worker._worker_loop
        undo = workers.install()
        assert epoch("fork") == plain
        for method in ("fork", "spawn", "forkserver"):
            diagnosis = diagnose_leak(WORKERS, 100_000, Budget(1, 1000))
            assert epoch(method, diagnosis) == plain
            print(json.dumps(diagnosis.conclude(40)))
        undo()
        undo()
        assert torch.utils.data._utils.worker._worker_loop is loop
"""


def test_workers_of_each_start_method_answer_and_yield_the_same_data(tmp_path):
    done = run(["python", write_script(tmp_path, JOB)])
    findings = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(each["holder"], each["lines"][0]["line"]) for each in findings] == [("dataset.seen", 13)] * 3


def test_says_so_when_no_worker_can_be_asked():
    diagnosis = diagnose_leak(WORKERS, 100_000, Budget(1, 1000))
    finding = diagnosis.advance(1)
    assert diagnosis.done and finding["holder"] is None and "no worker could be asked" in finding["cause"]
    diagnosis.close()
    diagnosis.close()
