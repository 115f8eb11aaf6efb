import pytest


class NeedsTorch(pytest.Module):
    def collect(self):
        # Without PyTorch, `import torch` would find this folder.
        pytest.importorskip("torch.nn", reason="PyTorch is not installed")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return NeedsTorch.from_parent(parent, path=module_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The names of the C functions that have run, from any thread."""
    from ferrostat.torch._library import Plan

    names, run = [], Plan.run

    def recorded(plan, function, *arguments):
        run(plan, function, *arguments)
        names.append(function.__name__.removeprefix("ferrostat_"))

    monkeypatch.setattr(Plan, "run", recorded)
    return names
