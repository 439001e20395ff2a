from weir_cli.main import app

app(prog_name="weir")
