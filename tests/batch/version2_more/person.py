import datetime

from pydantic import BaseModel, EmailStr, Field


class Person(BaseModel):
    name: str = Field(pattern=r"^\w{3}$")
    mail: EmailStr | None = None
    born: datetime.datetime | None = Field(None, gt=datetime.datetime(1900, 1, 1))
    fee: float = Field(0, multiple_of=0.01, ge=0, le=9)
