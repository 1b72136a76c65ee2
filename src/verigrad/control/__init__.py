"""PPO and SA-PPO on Gymnasium environments: the policy, and the stages that the loop runs for it."""
