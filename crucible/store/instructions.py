"""Stores the operator's persistent instructions, which apply to every session and task of a project."""

from sqlalchemy import Column, Integer, Table, Text, delete, insert, select

from crucible.domain.session import Instruction
from crucible.store.database import Database, metadata

instructions = Table(
    "instructions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("text", Text, nullable=False, unique=True),
)


class InstructionStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, text: str) -> None:
        with self._database.write() as connection:
            connection.execute(insert(instructions).prefix_with("OR IGNORE"), {"text": text})

    def remove(self, instruction_id: int) -> bool:
        """Delete the instruction, and return whether it existed."""
        with self._database.write() as connection:
            return (
                connection.execute(delete(instructions).where(instructions.c.id == instruction_id)).rowcount
                > 0
            )

    def list_all(self) -> list[Instruction]:
        with self._database.read() as connection:
            return [
                Instruction(*row)
                for row in connection.execute(select(instructions).order_by(instructions.c.id))
            ]
