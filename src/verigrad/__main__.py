from verigrad.cli.main import main
from verigrad.util.lifeline import end_with_owner

# A comparison starts its runs in this way.
end_with_owner()
main()
