from daqmill.launch.restart_rule import MAX_DEATHS_WITHOUT_COMMIT, DeathCount


def test_a_commit_starts_the_count_of_deaths_again():
    deaths, allowed = DeathCount("serve tap"), MAX_DEATHS_WITHOUT_COMMIT - 1
    assert not any(deaths.add(commit, "SIGKILL") for commit in (1, 2) for _ in range(allowed))
    assert "serve tap" in deaths.add(2, "SIGKILL")
