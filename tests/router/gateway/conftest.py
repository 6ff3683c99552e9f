import pytest

from tests.router.gateway.support import Stage


@pytest.fixture
async def stage():
    async with Stage() as stage:
        yield stage
