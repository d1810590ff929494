from agent_reach_cli.commands.serve import serve

serve(prog_name="python -m agent_reach.server")
