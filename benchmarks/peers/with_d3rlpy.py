"""d3rlpy's IQL and TD3+BC, without the logging of its `fit`."""

import contender
import d3rlpy


def main() -> None:
    args = contender.arguments()
    work, data = contender.WORK[args.algo], contender.read(args.data)
    dataset = d3rlpy.dataset.MDPDataset(
        data["observations"], data["actions"], data["rewards"], data["terminals"], data["timeouts"]
    )
    config, networks = {
        "iql": (d3rlpy.algos.IQLConfig, ("actor", "critic", "value")),
        "td3_bc": (d3rlpy.algos.TD3PlusBCConfig, ("actor", "critic")),
    }[args.algo]
    encoders = {f"{name}_encoder_factory": d3rlpy.models.VectorEncoderFactory([*work.hidden]) for name in networks}
    algo = config(batch_size=work.batch_size, **encoders).create(device="cpu:0")
    algo.build_with_dataset(dataset)

    def loop(updates: int) -> None:
        for _ in range(updates):
            algo.update(dataset.sample_transition_batch(work.batch_size))

    contender.serve(loop)


if __name__ == "__main__":
    main()
