from weir_engine.cuda import attention_plan, runner


def use_few_programs(monkeypatch, **plan):
    """The interpreter takes milliseconds for each program. `plan` has more of the planner's constants."""
    monkeypatch.setattr(runner, "ROW_COUNTS", ())
    for name, value in ({"MAX_PIECES": 2} | plan).items():
        monkeypatch.setattr(attention_plan, name, value)
