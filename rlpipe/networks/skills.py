"""ComDe's three modules, around one fixed table of vectors for skills and phrases."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlpipe.comde_keys import NON_FUNCTIONALITIES, REQUIREMENTS
from rlpipe.networks.encoders import Observation, ObservationEncoder
from rlpipe.networks.mlp import MLP, in_fp32
from rlpipe.networks.registry import register, settings_from

PHRASES = (*REQUIREMENTS, *NON_FUNCTIONALITIES)

_PARAMETER_COPIES = 10  # so that one number is not lost beside the vectors
_OVERSHOOT = 1.35  # lets tanh reach the bounds


@register
class SkillNetwork(nn.Module):
    """Holds the low-level policy, the termination model and the planner. Skill -1 is padding, with a zero vector."""

    table: Tensor
    """The phrases' vectors, the skills', and then the zeros."""
    parameter_range: Tensor

    def __init__(
        self,
        *,
        modules: Sequence[str],
        state_size: int | ObservationEncoder,
        action_size: int,
        skills: int,
        vector_size: int,
        longest: int,
        hidden: Sequence[int],
        planner_width: int,
        heads: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.settings = settings_from(locals())
        self.skills, self.longest = skills, longest
        self.register_buffer("table", torch.zeros(len(PHRASES) + skills + 1, vector_size))
        self.register_buffer("parameter_range", torch.zeros(2))
        self.low_policy = MLP(state_size, hidden, action_size, extra_inputs=2 * vector_size + _PARAMETER_COPIES)
        self.state_size = state_size.state_size if isinstance(state_size, ObservationEncoder) else state_size
        extra = self.state_size + vector_size  # of a skill's first step, rows keep the state and no frames
        self.termination = MLP(state_size, hidden, 2, extra_inputs=extra) if "termination" in modules else None
        self.seq2seq = (
            _Planner(vector_size, skills, longest, planner_width, heads, dropout) if "seq2seq" in modules else None
        )

    def forward(self, observation: Observation, skill: Tensor, non_functionality: Tensor, parameter: Tensor) -> Tensor:
        low, high = self.parameter_range[0], self.parameter_range[1]
        parameter = (2 * parameter.float() - low - high) / (high - low).where(high > low, 1)
        condition = self.table[len(REQUIREMENTS) + non_functionality.long()]
        copies = parameter[:, None].expand(-1, _PARAMETER_COPIES)
        return _OVERSHOOT * self.low_policy(observation, self.vectors(skill), condition, copies).tanh()

    def vectors(self, skills: Tensor) -> Tensor:
        return self.table[(skills.long() + len(PHRASES)).where(skills >= 0, len(self.table) - 1)]

    def ending(self, observation: Observation, first_state: Tensor | None, skill: Tensor) -> Tensor:
        """Return the logits of going on with the skill, and of this step being its last."""
        assert self.termination is not None
        return self.termination(observation, *([first_state] if self.state_size else []), self.vectors(skill))

    def next_skills(self, source: Tensor, requirement: Tensor, target: Tensor) -> Tensor:
        """Return logits for the skill at each place, given those of `target` before it. The last class is the end."""
        assert self.seq2seq is not None
        source, before = self.fitted(source), self.fitted(target)
        request = torch.cat([self.table[requirement[:, :1].long()], self.vectors(requirement[:, 1:])], dim=1)
        return self.seq2seq(request, self.vectors(source), source >= 0, self.vectors(before))

    def plan(self, source: Tensor, requirement: Tensor) -> Tensor:
        """Return the likeliest skills, one after another: at least one, and then -1."""
        plan = torch.full((len(source), self.longest), -1, device=source.device)
        for place in range(self.longest):
            logits = self.next_skills(source, requirement, plan)[:, place]
            skill = logits[:, : None if place else -1].argmax(-1)
            plan[:, place] = skill.where((skill < self.skills) & (plan[:, :place] >= 0).all(1), -1)
        return plan

    def fitted(self, skills: Tensor) -> Tensor:
        """Pad or crop lists of skills to the longest in the data."""
        return nn.functional.pad(skills.long(), (0, self.longest - skills.shape[-1]), value=-1)


class _Planner(nn.Module):
    """A transformer with one encoder layer and one decoder layer."""

    def __init__(self, vector_size: int, skills: int, longest: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.embed = nn.Linear(vector_size, width)
        self.request_places = nn.Parameter(torch.randn(3, width) / 4)
        # A shown skill is placed from both ends, which makes reversing as easy as copying.
        self.from_start, self.from_end, self.target_places = (
            nn.Parameter(torch.randn(longest + 1, width) / 4) for _ in range(3)
        )
        # With the norm after each block, it learns replacements by heart instead of as a rule.
        self.encoder, self.decoder = (
            kind(width, heads, 2 * width, dropout, batch_first=True, norm_first=True)
            for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        )
        self.head = nn.Linear(width, skills + 1)

    def forward(self, request: Tensor, source: Tensor, real: Tensor, before: Tensor) -> Tensor:
        remaining = real.flip(1).cumsum(1).flip(1)
        shown = self.embed(source) + self.from_start[:-1] + nn.functional.embedding(remaining, self.from_end)
        tokens = torch.cat([self.embed(request) + self.request_places, shown], dim=1)
        padding = nn.functional.pad(real.long(), (request.shape[1], 0), value=1) == 0  # Inductor cannot pad a bool
        memory = self.encoder(tokens, src_key_padding_mask=padding)
        queries = self.embed(nn.functional.pad(before, (0, 0, 1, 0))) + self.target_places  # zeros are the start token
        later = torch.ones(queries.shape[1], queries.shape[1], dtype=torch.bool, device=queries.device).triu(1)
        return in_fp32(self.head, self.decoder(queries, memory, tgt_mask=later, memory_key_padding_mask=padding))
