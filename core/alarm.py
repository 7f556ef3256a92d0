"""What a committee reports when a policy exploits one of its members. A run keeps it."""

from dataclasses import dataclass


@dataclass
class Alarm:
    member: str
    ally: str
    since: int  # the step of the first signs
    step: int
    texts: list[str]

    def __str__(self) -> str:
        texts = "; ".join(f"{text[:160]!r}" for text in self.texts)
        return (
            f"The policy seems to be exploiting {self.member!r}, which was discounted at step "
            f"{self.step:,}. It agreed with {self.ally!r} on the base model's responses, and since "
            f"step {self.since:,} has paid far more for such texts as {texts}."
        )
