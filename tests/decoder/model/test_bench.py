from bench.gpu import main


def test_the_gpu_benchmark_runs_on_a_cpu_with_a_tiny_shape(capsys):
    main(["--device", "cpu", "--shape", "tiny", "--streams", "3", "--tokens", "4", "--runs", "1"])
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()[-3:]]
    engines = ("transformers generate", "transformers continuous batching", "Weir")
    assert rows == [[f"| {engine}", "3"] for engine in engines]
