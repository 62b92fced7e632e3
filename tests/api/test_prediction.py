import pytest

MESSAGES = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/completions": {"prompt": ["Hi", "Ho"]},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 4},
    "/completion": {"prompt": "Hi"},
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_prediction_reaches_the_model_or_is_refused_by_name(scripted, path):
    def send(content):
        prediction = {"type": "content", "content": content}
        return scripted.http.post(path, json={**ROUTES[path], "prediction": prediction})

    send([{"type": "text", "text": "For "}, {"type": "text", "text": path}]).raise_for_status()
    assert scripted.last_job().prediction == f"For {path}"
    refusal = send(7)
    assert refusal.status_code == 400
    assert "prediction" in refusal.text
