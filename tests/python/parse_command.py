"""Gives commands, as JSON on standard input, to their programs' own parsers, and prints what those understood.

It runs in the Python that has those programs, and starts none of them.
"""

import functools
import json
import sys


@functools.cache
def vllm_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def engine(model, options):
    connector = options.kv_transfer_config
    return [model, options.tensor_parallel_size, connector.kv_role, connector.kv_load_failure_policy]


def parse(command):
    match command:
        case ["vllm", *arguments]:
            options = vllm_parser().parse_args(arguments)
            return engine(options.model_tag, options)
        case ["vllm-router", *arguments]:
            from vllm_router.launch_router import parse_router_args

            options = parse_router_args(arguments)
            options._validate_router_args()
            return [options.port, bool(options.decode_selector or options.decode_urls)]
        case ["python3", "-m", "dynamo.vllm", *arguments]:
            from dynamo.vllm.args import parse_args

            options = parse_args(arguments)
            return engine(options.model, options.engine_args)
        case ["python3", "-m", "dynamo.frontend", *arguments]:
            from dynamo.frontend.main import parse_args

            sys.argv[1:] = arguments
            return [parse_args()[0].http_port, True]
        case ["python3", "-m", "sglang.launch_server", *arguments]:
            from sglang.srt.server_args import prepare_server_args

            options = prepare_server_args(arguments)
            role = {"prefill": "kv_producer", "decode": "kv_consumer"}[options.disaggregation_mode]
            return [options.model_path, options.tp_size, role, options.disaggregation_transfer_backend]
        case ["python3", "-m", "sglang_router.launch_router", *arguments]:
            from sglang_router.launch_router import parse_router_args

            options = parse_router_args(arguments)
            return [options.port, options.pd_disaggregation and bool(options.decode_selector)]
    raise ValueError(f"no parser for {command}")


def outcome(command):
    try:
        return parse(command)
    except SystemExit:
        return "refused"


if __name__ == "__main__":
    print(json.dumps([outcome(command) for command in json.load(sys.stdin)]))
